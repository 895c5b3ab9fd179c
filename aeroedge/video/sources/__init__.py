"""Where frames come from: images, video files and cameras."""
