"""A reader for each label format. Each has `find(tree)`, which gives its splits, or none if it is not its format."""
