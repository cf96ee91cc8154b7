"""Every use of a private torch name, feature-tested, so that a new torch release is checked in one place."""
