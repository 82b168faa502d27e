// CommonJS, because `import` ignores NODE_PATH, and .ci/run installs the packages outside the checkout.
const js = require("@eslint/js");
const { importX } = require("eslint-plugin-import-x");
const globals = require("globals");

module.exports = [
  js.configs.recommended,
  importX.flatConfigs.errors,
  {
    languageOptions: { ecmaVersion: "latest", globals: globals.browser },
    // A browser resolves only the exact file name.
    rules: { "import-x/extensions": ["error", "always"] },
  },
];
