"""The passes that know particular ops. Every other pass knows only kinds of step."""
