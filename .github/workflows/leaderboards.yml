name: Leaderboards

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

env:
  # Scores are computed from stored predictions, so neither torch nor any dataset is needed.
  # --check compares figures by digest, so only the job that draws them installs matplotlib.
  REPORT_PACKAGES: jinja2 numpy platformdirs pydantic rich scipy typer

jobs:
  check:
    if: github.event_name == 'pull_request'
    runs-on: ubuntu-latest
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: "3.15"
      - run: xargs pip install <<< "$REPORT_PACKAGES"
      - run: python -m vlbench leaderboard leaderboards --check

  # Two pull requests that were each up to date can leave a stale page once both are merged.
  regenerate:
    if: github.event_name == 'push'
    runs-on: ubuntu-latest
    timeout-minutes: 10
    permissions:
      contents: write
      pull-requests: write
    concurrency: leaderboards
    steps:
      - uses: actions/checkout@v7
        with:
          ref: main
      - uses: actions/setup-python@v7
        with:
          python-version: "3.15"
      - run: xargs pip install matplotlib <<< "$REPORT_PACKAGES"
      - run: python -m vlbench leaderboard leaderboards
      - run: python -m vlbench leaderboard leaderboards --check
      # main may be protected, so the pages are submitted as a pull request.
      - name: Open a pull request if the pages changed
        env:
          GH_TOKEN: ${{ github.token }}
          BRANCH: regenerated-leaderboards
        run: |
          git add leaderboards
          if ! git diff --cached --quiet; then
            git config user.name "github-actions[bot]"
            git config user.email "41898282+github-actions[bot]@users.noreply.github.com"
            git switch --create "$BRANCH"
            git commit -m "Regenerate the leaderboards"
            git push --force origin "$BRANCH"
            if [ -z "$(gh pr list --head "$BRANCH" --json number --jq '.[].number')" ]; then
              gh pr create --head "$BRANCH" --base main --fill
            fi
          fi
