# Save as .github/workflows/gate.yml in the repository that holds your model.
name: Model gate

on:
  pull_request:
    paths: ["model/**", "gate-policy.yaml"]

permissions:
  contents: read

jobs:
  gate:
    runs-on: ubuntu-latest
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v4
        with:
          lfs: true
      # Policy and data come from the target branch too, so that a pull request cannot loosen its own gate.
      - uses: actions/checkout@v4
        with:
          ref: ${{ github.event.pull_request.base.sha }}
          path: base
          lfs: true
      - uses: actions/setup-python@v5
        with:
          python-version: "3.14"
      - name: Install potstill without PyTorch
        env:
          # A repository variable: the URL of your potstill repository, ending in @COMMIT.
          POTSTILL_URL: ${{ vars.POTSTILL_URL }}
        run: pip install "potstill[cpu] @ git+$POTSTILL_URL"
      - name: Gate
        run: >-
          potstill gate model --baseline base/model --data base/holdout/labels.csv
          --policy base/gate-policy.yaml --junit gate.xml --markdown "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: gate
          path: gate.xml
