name: Release

on:
  push:
    tags: ["v[0-9]+.[0-9]+.[0-9]+", "v[0-9]+.[0-9]+.[0-9]+-*"]

permissions: {}

env:
  VERSION: ${{ github.ref_name }}

jobs:
  # This job runs other people's code, from npm and the Go modules, so it has no right to write.
  build:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-go@v5
        with:
          go-version-file: go.mod
          cache: false
      - uses: actions/setup-node@v4
        with:
          node-version: 22
      - run: make dist
      - name: Try the archive, and have it write the image's Dockerfile
        run: |
          tar -xzf bin/dist/berth-linux-amd64.tar.gz -C "$RUNNER_TEMP" --strip-components=1
          test "$("$RUNNER_TEMP/berth" version)" = "berth $VERSION linux/amd64"
          .ci/default-dockerfile "$RUNNER_TEMP/berth" >bin/Dockerfile
      - uses: actions/upload-artifact@v4
        with:
          name: files
          path: bin/dist
          if-no-files-found: error
      - uses: actions/upload-artifact@v4
        with:
          name: image
          path: bin/Dockerfile
          if-no-files-found: error

  image:
    needs: build
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    permissions:
      packages: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: image
      - uses: docker/setup-qemu-action@v3
      - uses: docker/setup-buildx-action@v3
      - uses: docker/login-action@v3
        with:
          registry: ghcr.io
          username: ${{ github.actor }}
          password: ${{ github.token }}
      - name: Build and push
        run: |
          image=ghcr.io/${GITHUB_REPOSITORY,,}
          tags=(--tag "$image:$VERSION")
          [[ $VERSION == *-* ]] || tags+=(--tag "$image:latest")
          docker buildx build --platform linux/amd64,linux/arm64 --push "${tags[@]}" \
            --label "org.opencontainers.image.source=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" \
            --label "org.opencontainers.image.version=$VERSION" .

  # It comes last, so that no release is announced whose image is missing.
  publish:
    needs: [build, image]
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: files
      - name: Create the release
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          sha256sum --check SHA256SUMS
          flags=(--verify-tag --generate-notes)
          [[ $VERSION != *-* ]] || flags+=(--prerelease)
          gh release create "$VERSION" "${flags[@]}" berth-* SHA256SUMS
