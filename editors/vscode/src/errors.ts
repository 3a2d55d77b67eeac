// Shows a failure with its remedy.
import * as vscode from "vscode";
import { BerthError, isKind, messageOf } from "./connection";
import { notify, type Actions, type Runner } from "./dialogs";
import type { Events } from "./events";
import type { Action, DiscardParams, UpdateParams } from "./protocol";
import { showReport } from "./reports";
import { few, printable, withHint } from "./text";

/** Where an error has actions, its hint says the same in terms of the command line. */
export function explain(error: unknown): string {
  return withHint(messageOf(error), error instanceof BerthError && !error.data.actions ? error.data.hint : undefined);
}

/** Says what work an action throws away, if any. */
export function lossOf({ method, params }: Action): string | undefined {
  const { abort, commit, paths = [] } = params as DiscardParams & UpdateParams;
  if (method === "changes/discard") return `This throws away the sandbox's ${commit ? `commit ${commit.slice(0, 8)}` : `work on ${few(paths, 10).join(", ")}`}.`;
  return abort ? "This throws away the edits that were made in the sandbox since it began." : undefined;
}

/** What the user has cancelled is no failure. */
export function showError(ctx: Runner & { events: Events; log(line: string): void }, error: unknown, actions: Actions = {}): void {
  if (error instanceof vscode.CancellationError || isKind(error, "cancelled")) return;
  const { details = [], paths = [], actions: remedies = [] } = error instanceof BerthError ? error.data : {};
  const report = printable([explain(error), "", ...details, ...paths].join("\n"));
  ctx.log(error instanceof Error && !(error instanceof BerthError) ? (error.stack ?? report) : report.trimEnd());
  // A notification is one paragraph, and the last line of a command's output most often says why it failed.
  const last = details.findLast((line) => line.trim());
  const buttons = (chosen: Action[]) => Object.fromEntries(chosen.map((action) => [action.title, () => ctx.events.remedy.fire(action)]));
  notify(ctx, "error", explain(error) + (last ? ` — ${printable(last)}` : ""), {
    ...actions,
    ...buttons(remedies.filter((action) => !lossOf(action))),
    // Without a button, the editor would cut the message off after one line, and the hint with it.
    "Show Details": () => showReport("berth error", report),
    "Check Setup": isKind(error, "unavailable", "imageMissing") && (() => vscode.commands.executeCommand("berth.doctor")),
    // The first button is the default, so these come last.
    ...buttons(remedies.filter(lossOf)),
  });
}
