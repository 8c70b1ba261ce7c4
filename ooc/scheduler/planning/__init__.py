"""Choose tiles, panels and chunks within a budget. Nothing here touches array data."""
