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
          - {platform: rocm, base: "docker.io/vllm/vllm-openai-rocm:v0.34.0"}
          - {platform: cuda, base: "docker.io/vllm/vllm-openai:v0.34.0"}
          - {platform: cpu, base: "docker.io/vllm/vllm-openai-cpu:v0.34.0-x86_64"}
    env:
      PLATFORM: ${{ matrix.platform }}
      BASE_IMAGE: ${{ matrix.base }}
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
          docker build --file Dockerfile.rocm --build-arg BASE_IMAGE --tag "$image" \
            --label "org.opencontainers.image.source=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" .
          docker run --rm --entrypoint draftgate "$image" --version | grep -Fx "draftgate ${GITHUB_REF_NAME#v}"
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
          docker push "$image"
