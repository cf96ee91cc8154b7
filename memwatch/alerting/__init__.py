"""From events to alerts, with no torch, no I/O and an injected clock: events -> detectors -> conditions -> book."""
