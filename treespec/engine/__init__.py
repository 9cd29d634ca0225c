"""`Engine`: a queue of requests that come and go, and the prefixes that they leave cached."""
