// Brings a sandbox's work back: merge, apply, fetch, and the update that answers a conflict.
import * as vscode from "vscode";
import { isKind, type BerthError } from "../connection";
import type { Context } from "../context";
import { ask, confirm, notify } from "../dialogs";
import { showError } from "../errors";
import { fileUri } from "../files/uri";
import { perform } from "../perform";
import { isActive } from "../project";
import type { Alert, MergeParams, MergeResult } from "../protocol";
import type { Sandbox } from "../sandbox";
import { count, few } from "../text";
import { lineCounts } from "../view/items";
import { rowOf } from "../view/rows";
import { fileOf, review } from "./review";
import { sandboxOf } from "./target";

const landable = (sandbox: Sandbox) => sandbox.landable;
const invoke = (command: string, sandbox: Sandbox) => () => vscode.commands.executeCommand(`berth.${command}`, rowOf(sandbox));
const showOwnChanges = () => vscode.commands.executeCommand("workbench.view.scm");

export function registerLanding(ctx: Context): void {
  ctx.command("merge", async (target) => merge(ctx, await sandboxOf(ctx, target, "merge", landable)));
  ctx.command("apply", async (target) => apply(ctx, await sandboxOf(ctx, target, "apply", landable)));
  ctx.command("applyFile", async (target) => {
    const { sandbox, path } = await fileOf(ctx, target);
    await apply(ctx, sandbox, path, target !== undefined);
  });
  ctx.command("update", async (target) => update(ctx, await sandboxOf(ctx, target, "update", landable)));
  ctx.command("fetch", async (target) => {
    const { project, id, name } = await sandboxOf(ctx, target, "fetch from", landable);
    const { refs } = await perform(project, `Fetching from ${name}`, "changes/fetch", { sandbox: id });
    notify(ctx, "info", refs.length > 0 ? `Fetched ${few(refs.map(({ ref }) => ref), 5).join(", ")}.` : `${name} has no commits to fetch.`);
  });
}

function alertLines(alerts: readonly Alert[]): string[] {
  if (alerts.length === 0) return [];
  return ["", "Your machine may run these without asking. Look at them first:", ...few(alerts.map(({ path, reason }) => `${path}: ${reason}`), 10)];
}

function listWork({ project, id, name }: Sandbox) {
  return perform(project, `Listing the changes of ${name}`, "changes/list", { sandbox: id });
}

async function merge(ctx: Context, sandbox: Sandbox): Promise<void> {
  const { name } = sandbox;
  const { changes, commits, alerts = [] } = await listWork(sandbox);
  const into = sandbox.info.target ?? (await ask(`Merge ${name}`, { prompt: "The branch to merge into", check: (branch) => (branch ? undefined : "Name a branch.") }));
  const lines = [
    `${count(changes.length, "file")} changed (${lineCounts(changes)}), ${count(commits.length, "commit")}.`,
    ...(sandbox.runs.some(isActive) ? ["An agent is still at work there."] : []),
    ...(vscode.workspace.textDocuments.some(({ uri, isDirty }) => isDirty && uri.authority === sandbox.id) ? ["Your unsaved edits there are left out."] : []),
    ...alertLines(alerts),
  ];
  const question = `Merge ${name} into ${into}?`;
  const answer = await (alerts.length > 0 ? confirm("warning", question, lines, "Review", "Merge Anyway") : confirm("info", question, lines, "Merge", "Squash"));
  if (answer === "Review") return review(ctx, sandbox);

  // The sandbox may have changed since the listing. `unattended` stops at an alert that the user has not seen.
  const result = await mergeAsking(ctx, sandbox, { sandbox: sandbox.id, into, squash: answer === "Squash", unattended: alerts.length === 0 });
  if (!result) return;
  afterLanding(ctx, sandbox, alerts, result.alerts);
  const message = result.outcome === "upToDate" ? `${result.into} has the commits of ${name} already.` : `Merged ${name} into ${result.into}.`;
  notify(ctx, "info", message, { "Remove Sandbox": !result.removal && invoke("remove", sandbox) });
}

/** Asks about each thing that stops the merge, and tries again with the answer. */
async function mergeAsking(ctx: Context, sandbox: Sandbox, params: MergeParams): Promise<MergeResult | undefined> {
  try {
    return await perform(sandbox.project, `Merging ${sandbox.name}`, "changes/merge", params);
  } catch (error) {
    if (isKind(error, "uncommitted") && !params.commit && !params.leaveUncommitted) {
      return mergeAsking(ctx, sandbox, { ...params, ...(await askAboutUncommitted(sandbox, error)) });
    }
    if (isKind(error, "risky") && params.unattended) {
      await confirm("warning", "The merge brings files that your machine may run without asking.", few(error.data.paths ?? [], 10), "Merge Anyway");
      return mergeAsking(ctx, sandbox, { ...params, unattended: false });
    }
    if (!isKind(error, "conflict")) throw error;
    showError(ctx, error, { "Update Sandbox": () => update(ctx, sandbox), "Show My Changes": showOwnChanges });
    return undefined;
  }
}

async function askAboutUncommitted(sandbox: Sandbox, error: BerthError): Promise<Partial<MergeParams>> {
  const question = `${sandbox.name} has files that are not committed.`;
  const answer = await confirm("info", question, few(error.data.paths ?? [], 10), "Commit and Merge", "Merge Without Them");
  if (answer === "Merge Without Them") return { leaveUncommitted: true };
  return { commit: true, message: (await ask("Commit and merge", { prompt: "The commit's message", value: sandbox.runs[0]?.label })) || undefined };
}

/** A file that the user has pointed at is applied without a question, unless it has an alert. */
async function apply(ctx: Context, sandbox: Sandbox, path?: string, pointedAt = false): Promise<void> {
  const { changes, alerts = [] } = await listWork(sandbox);
  // A rename is only whole with both of its paths.
  const from = changes.find((change) => change.path === path)?.from;
  const paths = path === undefined ? undefined : [path, ...(from ? [from] : [])];
  const risks = alerts.filter((alert) => path === undefined || `${path}/`.startsWith(alert.path.replace(/\/?$/, "/")));
  if (!pointedAt || risks.length > 0) {
    const question = `Apply ${path ?? count(changes.length, "changed file")} from ${sandbox.name} to your own files?`;
    const lines = ["Nothing is staged or committed.", ...alertLines(risks)];
    const answer = await (risks.length > 0 ? confirm("warning", question, lines, "Review", "Apply Anyway") : confirm("info", question, lines, "Apply"));
    if (answer === "Review") return review(ctx, sandbox);
  }
  try {
    const result = await perform(sandbox.project, `Applying ${sandbox.name}`, "changes/apply", { sandbox: sandbox.id, paths });
    afterLanding(ctx, sandbox, alerts, result.alerts);
    const message = result.paths.length > 0 ? `Applied ${few(result.paths, 3).join(", ")} to your files.` : "Your files have those changes already.";
    notify(ctx, "info", message, { "Show My Changes": showOwnChanges });
  } catch (error) {
    if (!isKind(error, "conflict")) throw error;
    showError(ctx, error, { "Show My Changes": showOwnChanges });
  }
}

function afterLanding(ctx: Context, sandbox: Sandbox, seen: readonly Alert[], alerts: readonly Alert[] = []): void {
  sandbox.refreshWork();
  ctx.events.base.fire(sandbox);
  const unseen = alerts.filter(({ path }) => !seen.some((alert) => alert.path === path));
  if (unseen.length > 0) notify(ctx, "warning", `${sandbox.name} also has ${few(unseen.map(({ path, reason }) => `${path}: ${reason}`), 5).join("; ")}.`);
}

async function update(ctx: Context, sandbox: Sandbox): Promise<void> {
  const { from, conflicts } = await perform(sandbox.project, `Updating ${sandbox.name}`, "changes/update", { sandbox: sandbox.id });
  afterLanding(ctx, sandbox, []);
  if (conflicts.length === 0) {
    notify(ctx, "info", `${sandbox.name} is up to date with ${from}.`, { "Merge…": invoke("merge", sandbox) });
    return;
  }
  notify(ctx, "warning", `${sandbox.name} now has conflicts with ${from} in ${few(conflicts, 3).join(", ")}. Solve and commit them there, then merge again.`, {
    "Ask an Agent…": invoke("solveConflicts", sandbox),
    async "Open Files"() {
      for (const path of conflicts.slice(0, 10)) await vscode.commands.executeCommand("vscode.open", fileUri(sandbox, path), { preview: false });
    },
    "Open Terminal": invoke("terminal", sandbox),
  });
}
