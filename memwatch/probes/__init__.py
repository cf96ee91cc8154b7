"""Sources of figures. An unreadable source gives None, never zero."""
