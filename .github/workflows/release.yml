name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  version:
    runs-on: ubuntu-latest
    outputs:
      version: ${{ steps.names.outputs.version }}
      registry: ${{ steps.names.outputs.registry }}
    steps:
      - uses: actions/checkout@v4
      - id: names
        name: Check that the tag is the version of the package and of the chart
        run: |
          version=${GITHUB_REF_NAME#v}
          grep --line-regexp --fixed-strings "version = \"$version\"" pyproject.toml
          grep --line-regexp --fixed-strings "version: $version" helm/baton/Chart.yaml
          grep --line-regexp --fixed-strings "appVersion: $version" helm/baton/Chart.yaml
          echo "version=$version" >> "$GITHUB_OUTPUT"
          echo "registry=ghcr.io/${GITHUB_REPOSITORY_OWNER,,}" >> "$GITHUB_OUTPUT"

  images:
    needs: version
    strategy:
      matrix:
        include:
          - {device: cpu, suffix: ""}
          - {device: cuda, suffix: -cuda}
    runs-on: ubuntu-latest
    timeout-minutes: 90
    permissions:
      contents: read
      packages: write
    env:
      DEVICE: ${{ matrix.device }}
      IMAGE: ${{ needs.version.outputs.registry }}/baton:${{ needs.version.outputs.version }}${{ matrix.suffix }}
      TOKEN: ${{ github.token }}
    steps:
      - uses: actions/checkout@v4
      - name: Make room for CUDA's libraries
        if: matrix.device == 'cuda'
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/ghc
      - name: Build the image
        run: >-
          make image DEVICE="$DEVICE" IMAGE="$IMAGE"
          ARGS="--label org.opencontainers.image.source=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY"
      - run: docker run --rm "$IMAGE" --version
      - name: Publish the image
        run: |
          docker login "${IMAGE%%/*}" --username "$GITHUB_ACTOR" --password-stdin <<< "$TOKEN"
          docker push "$IMAGE"

  # It comes last, so that no published chart names an image that is missing.
  chart:
    needs: [version, images]
    runs-on: ubuntu-latest
    permissions:
      contents: read
      packages: write
    env:
      REGISTRY: ${{ needs.version.outputs.registry }}
      VERSION: ${{ needs.version.outputs.version }}
      TOKEN: ${{ github.token }}
    steps:
      - uses: actions/checkout@v4
      - uses: azure/setup-helm@v4
      - name: Package the chart with the published images as its default
        run: |
          sed --in-place "s|^  repository: baton$|  repository: $REGISTRY/baton|" helm/baton/values.yaml
          helm template baton helm/baton | grep --fixed-strings "$REGISTRY/baton:$VERSION"
          helm package helm/baton
      - name: Publish the chart
        run: |
          helm registry login "${REGISTRY%%/*}" --username "$GITHUB_ACTOR" --password-stdin <<< "$TOKEN"
          helm push "baton-$VERSION.tgz" "oci://$REGISTRY/charts"
