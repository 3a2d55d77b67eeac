// Shows what a project's config asks for, and grants exactly that.
import * as path from "node:path";
import { CancellationError } from "vscode";
import { isKind } from "./connection";
import { confirm, pick } from "./dialogs";
import type { Project } from "./project";
import type { Setting, Trust } from "./protocol";
import { showReport } from "./reports";

function describe(trust: Trust, ask: Setting): string[] {
  const place = path.relative(trust.directory, ask.source) + (ask.line ? `:${ask.line}` : "");
  return [
    `${ask.dropped ? "no longer " : ""}${ask.key} = ${JSON.stringify(ask.value)}`,
    `    ${ask.needsTrust ?? ""} (${place})`,
    ...(ask.files ?? []).flatMap((file) => [`    ${file.path}:`, ...file.text.split("\n").map((line) => `    | ${line}`)]),
  ];
}

/** Resolves once the config is trusted, and cancels the command if the user declines. */
export async function askForTrust(project: Project, directory?: string): Promise<void> {
  const trust = await project.request("trust/get", { directory });
  if (!trust.trusted) {
    const lines = trust.asks.flatMap((ask) => describe(trust, ask));
    const question = `Trust the berth config of ${path.basename(trust.directory)}?`;
    const reason = "It asks for more than a sandbox gets by default. Any change to it asks again.";
    // Nothing that is to be trusted may be cut off, and a dialog does not scroll.
    if (lines.length <= 12 && lines.every((line) => line.length <= 160)) {
      await confirm("warning", question, [reason, "", ...lines], "Trust");
    } else {
      // The empty lines are for the picker to cover.
      await showReport("What the config asks for", ["", "", "", "", "", reason, "", ...lines].join("\n"));
      const agreed = await pick(`${question} Read what it asks for below`, [
        { value: false, label: "Cancel", icon: "close" },
        { value: true, label: "Trust", icon: "workspace-trusted" },
      ]);
      if (!agreed) throw new CancellationError();
    }
    try {
      await project.request("trust/grant", { directory: trust.directory, digest: trust.digest });
    } catch (error) {
      if (!isKind(error, "conflict")) throw error;
      await askForTrust(project, directory);
    }
  }
  project.refresh();
}
