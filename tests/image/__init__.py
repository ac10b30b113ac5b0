"""`make test-image`: really build Dockerfile.rocm. It needs root, buildah and debootstrap."""
