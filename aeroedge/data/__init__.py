"""Labelled datasets, generated scenes, and corruptions of weather and light."""
