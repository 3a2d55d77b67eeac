import js from "@eslint/js";
import { defineConfig } from "eslint/config";
import typescript from "typescript-eslint";

const rendersLinks = ["showInformationMessage", "showWarningMessage", "showErrorMessage", "withProgress"];

export default defineConfig(
  { ignores: ["src/protocol.ts"] },
  js.configs.recommended,
  { rules: { eqeqeq: "error", "max-lines": ["error", 450] } },
  {
    files: ["**/*.mjs"],
    languageOptions: { globals: { process: "readonly", console: "readonly", URL: "readonly", fetch: "readonly" } },
  },
  {
    files: ["src/**/*.ts"],
    extends: [typescript.configs.strictTypeChecked],
    languageOptions: { parserOptions: { projectService: true } },
    rules: {
      "@typescript-eslint/restrict-template-expressions": ["error", { allowNumber: true }],
      "@typescript-eslint/no-confusing-void-expression": ["error", { ignoreArrowShorthand: true }],
      "@typescript-eslint/switch-exhaustiveness-check": ["error", { considerDefaultExhaustiveForUnions: true }],
    },
  },
  {
    files: ["src/**/*.ts"],
    ignores: ["src/dialogs.ts"],
    rules: {
      "no-restricted-properties": [
        "error",
        ...[...rendersLinks, "showQuickPick", "showInputBox", "MarkdownString"].map((property) => ({
          property,
          message: "It renders links or icons. Go through dialogs.ts, which keeps a sandbox's text inert.",
        })),
      ],
    },
  },
);
