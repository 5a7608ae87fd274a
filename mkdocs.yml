site_name: perstep
theme: { name: readthedocs, highlightjs: false }
exclude_docs: |
  *.py
  *.pyc
  *.tsv
  *.toml
validation:
  omitted_files: warn
  anchors: warn
  not_found: info  # links to examples leave the site; tests/test_docs.py checks every link
nav:
  - index.md
  - Logs: [logs.md, evaluation.md, blame.md, judges.md, viewer.md]
  - Playing: [environments.md, tools.md, harbor.md, servers.md, steering.md]
  - Training: [training.md, methods.md, credit.md, comparing.md, feedback.md, scaling.md]
  - Other trainers: [moving.md, integrations.md, terms.md]
  - extending.md
  - Reference:
      - reference/commands.md
      - reference/python.md
      - reference/settings.md
      - reference/environments.md
      - reference/parts.md
      - reference/recipes.md
      - reference/catalogue.md
  - benchmarks.md
