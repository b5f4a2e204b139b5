site_name: hetu_bn
use_directory_urls: false  # so that links also work when the pages are opened as files
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Guide:
      - api.md
      - batch-norm.md
      - training.md
      - data.md
      - checkpoints.md
      - debugging.md
      - gpu.md
      - Distributed training: distributed.md
      - performance.md
  - Other frameworks:
      - compile.md
      - pytorch.md
      - onnx.md
      - migrating.md
  - Reference:
      - reference/graphs.md
      - reference/ops.md
      - reference/layers.md
      - reference/training.md
      - reference/data.md
      - reference/debugging.md
      - reference/conversion.md
      - reference/extending.md
      - reference/errors.md
  - Development:
      - extending.md
      - testing.md
      - design.md
      - CONTRIBUTING.md
      - CHANGELOG.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # so that the site asks no other host for anything
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight, toc.follow]
extra_css: [site.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search: { separator: '[\s\-.,()]+' }
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/hooks.py]
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
              warn_missing_types: false
              warn_unknown_params: false
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 2
            inherited_members: [__init__]
            line_length: 88
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
