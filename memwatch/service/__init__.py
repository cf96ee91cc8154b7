"""One process per user and node, without torch: metrics, alert delivery and the live page."""
