"""Download, read and annotate the ALFRED dataset.

The base URLs of the published files are defined here, so that the command line can show them as defaults
without importing the downloader.
"""

_REPOSITORY = "https://raw.githubusercontent.com/askforalfred/alfred/f91f4c0c96c7a29f33d0557f86b0a21035379b3b"

ARCHIVE_URL = "https://ai2-vision-alfred.s3-us-west-2.amazonaws.com"
SPLITS_URL = f"{_REPOSITORY}/data/splits"
LAYOUTS_URL = f"{_REPOSITORY}/gen/layouts"
SCENES_URL = "https://raw.githubusercontent.com/allenai/ai2thor/2df5027eb4e0c54473ebd92044fef27c735f5526"
