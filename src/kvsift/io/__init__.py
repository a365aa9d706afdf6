"""Reading users' files and text, and writing files atomically."""
