"""`rtj doctor`. `examination` fetches, and the other modules judge what it fetched."""
