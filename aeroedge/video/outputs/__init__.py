"""Where results go. Files and cameras share these writers."""
