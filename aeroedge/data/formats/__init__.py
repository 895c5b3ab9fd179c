"""A reader for each label format. Its `find(tree)` gives the dataset's splits, or none if the format is another."""
