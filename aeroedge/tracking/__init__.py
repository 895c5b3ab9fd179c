"""From boxes to objects: ids that follow them, and a record of each."""
