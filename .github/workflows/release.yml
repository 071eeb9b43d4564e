# A tag such as octavo-kv-cache-v0.1.1 releases that one package.
name: Release

on:
  push:
    tags: ["octavo-*-v*"]

permissions:
  contents: read

jobs:
  ci:
    uses: ./.github/workflows/ci.yml

  slow:
    uses: ./.github/workflows/slow.yml

  sdist:
    runs-on: ubuntu-latest
    outputs:
      package: ${{ steps.tag.outputs.package }}
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install build griffe
      - id: tag
        run: python .ci/packages.py "$GITHUB_REF_NAME" >> "$GITHUB_OUTPUT"
      - run: python .ci/check_api.py --releasing "$GITHUB_REF_NAME"
      - name: Build the sdist and, unless it has kernels, a wheel from it
        env:
          PACKAGE: ${{ steps.tag.outputs.package }}
        run: |
          if [ "$PACKAGE" = backend ]; then only=(--sdist); fi
          python -m build "${only[@]}" -o dist "packages/$PACKAGE"
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist

  kernels:
    needs: sdist
    if: needs.sdist.outputs.package == 'backend'
    strategy:
      matrix:
        os: [ubuntu-latest, ubuntu-24.04-arm]
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          name: dist
          path: sdist
      # The kernels do not link to Python, so one build serves every version.
      - run: pipx run cibuildwheel --output-dir dist sdist/*.tar.gz
        env:
          CIBW_BUILD: cp311-manylinux_*
          CIBW_ARCHS: native
      - run: sudo apt-get update -qq && sudo apt-get install -y -qq qemu-user
      - run: python3 .ci/check_wheel.py dist/*.whl
      - uses: actions/upload-artifact@v4
        with:
          name: dist-${{ matrix.os }}
          path: dist

  publish:
    needs: [ci, slow, sdist, kernels]
    if: ${{ !cancelled() && !contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled') }}
    runs-on: ubuntu-latest
    environment: octavo-${{ needs.sdist.outputs.package }}
    permissions:
      id-token: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          pattern: dist*
          path: dist
          merge-multiple: true
      - uses: pypa/gh-action-pypi-publish@release/v1
