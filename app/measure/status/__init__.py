"""`draftgate status`: tell from `/metrics` alone whether drafting pays, for whom, and what next.

`snapshot` reads the series, and `judgement` draws the conclusions from them. `advice` chooses the
next step, whose command `commands` writes. `rows` judges each key or kind, and `report` prints it.
"""
