"""Video made under control videos: the source, its controls and masks, the chunks, and the files that come out."""
