# `make docs` builds the manual into site/. It must load nothing from another host.
site_name: kauldron_lite
strict: true
use_directory_urls: false # So that the pages also open from the disk.
exclude_docs: |
  _site/*.py
  __pycache__/
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
watch: [kauldron_lite]

theme:
  name: material
  font: false
  icon: {logo: material/pot-steam}
  features: [content.code.copy, navigation.footer, navigation.indexes, navigation.tabs, search.highlight, toc.follow]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default, toggle: {icon: material/weather-night, name: Dark}}
    - {media: "(prefers-color-scheme: dark)", scheme: slate, toggle: {icon: material/weather-sunny, name: Light}}
extra_css: [_site/style.css]

markdown_extensions:
  - pymdownx.highlight: {pygments_lang_class: true}
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}} # As GitHub's.

hooks: [docs/_site/links.py, docs/_site/search.py]

plugins:
  - search:
      separator: '[\s\-.,:=/()\[\]"`]+'
  - mkdocstrings:
      handlers:
        python:
          paths: [., kauldron_lite] # The second makes `kd` and `konfig` the roots of their names.
          options:
            preload_modules: [kauldron_lite]
            extensions: [docs/_site/reference.py]
            allow_inspection: false
            filters: ["!^_", "^__call__$", "^_step$"]
            members_order: source
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_labels: true
            merge_init_into_class: true
            separate_signature: true
            line_length: 88
            docstring_section_style: list
            docstring_options: {warn_missing_types: false}

nav:
  - Start:
      - index.md
      - tutorials/first-run.md
      - concepts.md
      - tutorials/own-model.md
      - tutorials/language-model.md
      - tutorials/image-model.md
      - tutorials/sweep.md
      - tutorials/went-wrong.md
      - coming-from.md
      - glossary.md
  - Recipes: recipes.md
  - Guides:
      - Basics:
          - training.md
          - configs.md
          - evaluation.md
          - checkpoints.md
          - logging.md
          - export.md
          - notebooks.md
      - Data:
          - data.md
          - your-data.md
          - large-data.md
          - augmentation.md
      - Models:
          - models-and-optimizers.md
          - model-styles.md
          - nnx.md
          - losses-and-metrics.md
          - pretrained.md
          - images.md
          - ebm.md
      - Language models:
          - language-models.md
          - chat.md
          - preferences.md
      - Many runs:
          - sweeps.md
          - compare.md
          - trackers.md
      - Many devices:
          - accelerators.md
          - sharding.md
          - launching.md
      - Debugging:
          - inspect.md
          - hooks.md
          - recovery.md
      - Extending:
          - callbacks.md
          - custom-step.md
  - Reference:
      - reference/index.md
      - reference/train.md
      - reference/konfig.md
      - reference/data.md
      - reference/data-loaders.md
      - reference/data-augment.md
      - reference/data-py.md
      - reference/nn.md
      - reference/losses.md
      - reference/metrics.md
      - reference/summaries.md
      - reference/optim.md
      - reference/evals.md
      - reference/callbacks.md
      - reference/ckpts.md
      - reference/export.md
      - reference/launch.md
      - reference/sharding.md
      - reference/inspect.md
      - reference/hooks.md
      - reference/ebm.md
      - reference/kontext.md
      - reference/typing.md
      - reference/random.md
      - reference/contrib.md
      - reference/compat.md
  - About:
      - upgrading.md
      - from-kauldron.md
      - performance.md
      - reliability.md
      - architecture.md
      - contributing.md
