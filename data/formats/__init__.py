"""File formats: storage, text, images, shards and other projects' weights."""
