name: images

on:
  push:
    tags: ["v[0-9]*"]

permissions:
  contents: read
  packages: write

jobs:
  publish:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        include:
          - {platform: rocm, image: vllm-openai-rocm, suffix: ""}
          - {platform: cuda, image: vllm-openai, suffix: ""}
          - {platform: cpu, image: vllm-openai-cpu, suffix: "-x86_64"}
    env:
      PLATFORM: ${{ matrix.platform }}
      VLLM_IMAGE: ${{ matrix.image }}
      TAG_SUFFIX: ${{ matrix.suffix }}
    steps:
      - uses: actions/checkout@v4
      - name: Make room for a base of tens of gigabytes
        run: |
          sudo rm -rf /usr/share/dotnet /usr/local/lib/android /usr/local/.ghcup /opt/hostedtoolcache
          docker image prune --all --force
      - name: Build and push
        env:
          TOKEN: ${{ secrets.GITHUB_TOKEN }}
        run: |
          image="ghcr.io/${GITHUB_REPOSITORY,,}:${GITHUB_REF_NAME#v}-$PLATFORM"
          docker build --file Dockerfile.rocm --build-arg VLLM_IMAGE --build-arg TAG_SUFFIX --tag "$image" \
            --label "org.opencontainers.image.source=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" .
          docker run --rm --entrypoint draftgate "$image" --version | grep -Fx "draftgate ${GITHUB_REF_NAME#v}"
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
          docker push "$image"
