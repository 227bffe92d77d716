"""Images and audio in requests: how their files are read, and which tokens of a prompt stand for them."""
