"""Take a path from its old contents to a whole new result, or leave it as it was."""
