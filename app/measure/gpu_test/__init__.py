"""Try Draftgate on a new machine, and keep all that a bug report needs in one file."""
