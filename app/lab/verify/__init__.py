"""Does a drafter leave the output alone?

Each side answers the same trials, with no knowledge of the other, so one GPU can serve them in
turn. The two records are compared afterwards.
"""
