site_name: canter
site_dir: build/site
strict: true
hooks: [.ci/mkdocs_hooks.py]
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
theme:
  name: readthedocs
  highlightjs: false
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            merge_init_into_class: true
            members_order: source
            separate_signature: true
            filters: ["!^_"]
nav:
  - Tutorial: index.md
  - From your rule: your-rule.md
  - Training:
      - untuned.md
      - training.md
      - guidance.md
      - logs.md
      - studies.md
      - envs.md
      - observations.md
      - own-network.md
      - own-algorithm.md
      - extensions.md
      - self-play.md
      - populations.md
      - goals.md
      - export.md
  - With your own learner:
      - collector.md
      - vector-envs.md
  - Speed:
      - diagnosis.md
      - slow-env.md
      - scaling.md
      - benchmarks.md
  - Look-up:
      - coming-from.md
      - platforms.md
      - stored-runs.md
      - reference.md
      - architecture.md
