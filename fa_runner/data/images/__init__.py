"""`dataset=folder`: finding a folder's images, decoding them, and loading them."""
