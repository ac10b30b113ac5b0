# Compose serves this file in place of rocm.yaml when DRAFTGATE_PRESET is set. A file beats a
# preset, so this one sets nothing.
version: 1
