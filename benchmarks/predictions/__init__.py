"""Plans against what their jobs then take."""
