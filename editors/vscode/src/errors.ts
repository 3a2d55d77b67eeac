// Shows a failure with its remedy.
import * as vscode from "vscode";
import { BerthError, isKind, messageOf } from "./connection";
import { notify, type Actions, type Runner } from "./dialogs";
import { showReport } from "./reports";
import { printable, withHint } from "./text";

export function explain(error: unknown): string {
  return withHint(messageOf(error), error instanceof BerthError ? error.data.hint : undefined);
}

/** What the user has cancelled is no failure. */
export function showError(ctx: Runner & { log(line: string): void }, error: unknown, actions: Actions = {}): void {
  if (error instanceof vscode.CancellationError || isKind(error, "cancelled")) return;
  const { details = [], paths = [] } = error instanceof BerthError ? error.data : {};
  const report = printable([explain(error), "", ...details, ...paths].join("\n"));
  ctx.log(error instanceof Error && !(error instanceof BerthError) ? (error.stack ?? report) : report.trimEnd());
  // A notification is one paragraph, and the last line of a command's output most often says why it failed.
  const last = details.findLast((line) => line.trim());
  notify(ctx, "error", explain(error) + (last ? ` — ${printable(last)}` : ""), {
    ...actions,
    // Without a button, the editor would cut the message off after one line, and the hint with it.
    "Show Details": () => showReport("berth error", report),
    "Check Setup": isKind(error, "unavailable", "imageMissing") && (() => vscode.commands.executeCommand("berth.doctor")),
  });
}
