"""The expensive looks that name a cause. Each runs for a few steps and leaves nothing installed."""
