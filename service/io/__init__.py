"""Where images come from: uploads, named paths and URLs, each confined to what it may read."""
