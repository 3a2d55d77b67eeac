// Brings a sandbox's work back: merge, apply, fetch, update, and the remedies that their errors offer.
import * as vscode from "vscode";
import { BerthError, isKind, type Method, type Params } from "../connection";
import type { Context } from "../context";
import { ask, confirm, notify } from "../dialogs";
import { lossOf, showError } from "../errors";
import { fileUri } from "../files/uri";
import { perform } from "../perform";
import { isActive } from "../project";
import type { Action, Alert, ApplyParams, MergeParams, RunResult, UpdateParams } from "../protocol";
import type { Sandbox } from "../sandbox";
import { count, few, printable } from "../text";
import { lineCounts } from "../view/items";
import { rowOf } from "../view/rows";
import { fileOf, review } from "./review";
import { refusal, sandboxOf } from "./target";

const landable = (sandbox: Sandbox) => sandbox.landable;
const invoke = (command: string, sandbox: Sandbox) => () => vscode.commands.executeCommand(`berth.${command}`, rowOf(sandbox));
const showOwnChanges = () => vscode.commands.executeCommand("workbench.view.scm");

export function registerLanding(ctx: Context): void {
  ctx.command("merge", async (target) => merge(ctx, await sandboxOf(ctx, target, "merge", landable)));
  ctx.command("apply", async (target) => apply(ctx, await sandboxOf(ctx, target, "apply", landable)));
  ctx.command("applyFile", async (target) => {
    const { sandbox, path } = await fileOf(ctx, target);
    await apply(ctx, sandbox, [path], target !== undefined);
  });
  ctx.command("update", async (target) => update(ctx, await sandboxOf(ctx, target, "update", landable)));
  ctx.command("fetch", async (target) => fetchCommits(ctx, await sandboxOf(ctx, target, "fetch from", landable)));
  ctx.own(ctx.events.remedy.event((action) => ctx.attempt(() => remedy(ctx, action))));
}

/** Sends a request that an error has offered. One that has a command goes through it, with its questions and its report. */
async function remedy(ctx: Context, action: Action): Promise<void> {
  const params = action.params as MergeParams & ApplyParams & UpdateParams;
  const sandbox = ctx.sandboxes.find(({ id }) => id === params.sandbox);
  if (!sandbox) throw refusal("That sandbox has been removed");
  const loss = lossOf(action);
  if (loss) await confirmOrReview(ctx, sandbox, `${action.title} in ${sandbox.name}?`, [loss], action.title);
  switch (action.method) {
    case "changes/list":
      return review(ctx, sandbox);
    case "changes/merge":
      return merge(ctx, sandbox, params);
    case "changes/apply":
      return apply(ctx, sandbox, params.paths);
    case "changes/update":
      return update(ctx, sandbox, params);
    case "changes/fetch":
      return fetchCommits(ctx, sandbox);
  }
  const result = await perform(sandbox.project, action.title, action.method as Method, action.params as Params<Method>);
  afterLanding(ctx, sandbox);
  const ran = action.method === "exec/run" ? (result as RunResult) : undefined;
  if (ran && ran.exitCode !== 0) throw refusal(`${action.title} failed in ${sandbox.name}: ${printable(ran.stderr)}`);
  notify(ctx, "info", `Done in ${sandbox.name}: ${action.title}.`);
}

/** Asks before a step that is hard to take back. Enter chooses Review, which cancels the command. */
async function confirmOrReview(ctx: Context, sandbox: Sandbox, question: string, lines: readonly string[], yes: string): Promise<void> {
  if ((await confirm("warning", question, lines, "Review", yes)) === yes) return;
  await review(ctx, sandbox);
  throw new vscode.CancellationError();
}

async function fetchCommits(ctx: Context, { project, id, name }: Sandbox): Promise<void> {
  const { refs } = await perform(project, `Fetching from ${name}`, "changes/fetch", { sandbox: id });
  notify(ctx, "info", refs.length > 0 ? `Fetched ${few(refs.map(({ ref }) => ref), 5).join(", ")}.` : `${name} has no commits to fetch.`);
}

function alertLines(alerts: readonly Alert[]): string[] {
  if (alerts.length === 0) return [];
  return ["", "Your machine may run these without asking. Look at them first:", ...few(alerts.map(({ path, reason }) => `${path}: ${reason}`), 10)];
}

function listWork({ project, id, name }: Sandbox) {
  return perform(project, `Listing the changes of ${name}`, "changes/list", { sandbox: id });
}

/** A listing is always against the sandbox's own target, so a dry run stands in for it where the branch is another. */
async function previewMerge(sandbox: Sandbox, params: MergeParams) {
  const dryRun = { ...params, dryRun: true, commit: true, leaveUncommitted: false };
  if (params.into) return perform(sandbox.project, `Listing the changes of ${sandbox.name}`, "changes/merge", dryRun);
  const work = await listWork(sandbox);
  const problem = work.problems?.[0];
  if (problem) throw new BerthError(problem.message, problem);
  return { ...work, into: work.target ?? "its target" };
}

async function merge(ctx: Context, sandbox: Sandbox, given: MergeParams = { sandbox: sandbox.id }): Promise<void> {
  const { name, project } = sandbox;
  const params = { ...given };
  if (!sandbox.info.target) params.into ??= await ask(`Merge ${name}`, { prompt: "The branch to merge into", check: (branch) => (branch ? undefined : "Name a branch.") });
  const { revision, into, changes = [], commits = [], alerts = [] } = await previewMerge(sandbox, params);
  const lines = [
    `${count(changes.length, "file")} changed (${lineCounts(changes)}), ${count(commits.length, "commit")}.`,
    ...(sandbox.runs.some(isActive) ? ["An agent is still at work there."] : []),
    ...(vscode.workspace.textDocuments.some(({ uri, isDirty }) => isDirty && uri.authority === sandbox.id) ? ["Your unsaved edits there are left out."] : []),
    ...alertLines(alerts),
  ];
  const question = `Merge ${name} into ${into}?`;
  if (alerts.length > 0) await confirmOrReview(ctx, sandbox, question, lines, "Merge Anyway");
  else params.squash = (await confirm("info", question, lines, "Merge", "Squash")) === "Squash";

  const send = (answers: Partial<MergeParams>) => perform(project, `Merging ${name}`, "changes/merge", { ...params, ...answers, ifRevision: revision });
  const result = await landAsking(ctx, sandbox, "Merge", send, { acceptAlerts: alerts.length > 0 });
  afterLanding(ctx, sandbox, alerts, result.alerts);
  const message = result.outcome === "upToDate" ? `${result.into} has the commits of ${name} already.` : `Merged ${name} into ${result.into}.`;
  notify(ctx, "info", message, { "Remove Sandbox": !result.removal && invoke("remove", sandbox) });
}

/** Asks about each thing that stops a merge or an apply, and sends it again with the answer. */
async function landAsking<R>(ctx: Context, sandbox: Sandbox, verb: string, send: (answers: Partial<MergeParams>) => Promise<R>, answers: Partial<MergeParams>): Promise<R> {
  try {
    return await send(answers);
  } catch (error) {
    if (isKind(error, "uncommitted")) return landAsking(ctx, sandbox, verb, send, { ...answers, ...(await askAboutUncommitted(sandbox, error)) });
    if (isKind(error, "risky")) {
      await confirmOrReview(ctx, sandbox, error.message, error.data.details ?? [], `${verb} Anyway`);
      return landAsking(ctx, sandbox, verb, send, { ...answers, acceptAlerts: true });
    }
    // The host has no remedy for a conflict with the user's own files.
    if (!isKind(error, "conflict") || error.data.actions) throw error;
    showError(ctx, error, { "Show My Changes": showOwnChanges });
    throw new vscode.CancellationError();
  }
}

async function askAboutUncommitted(sandbox: Sandbox, error: BerthError): Promise<Partial<MergeParams>> {
  const question = `${sandbox.name} has files that are not committed.`;
  const answer = await confirm("info", question, few(error.data.paths ?? [], 10), "Commit and Merge", "Merge Without Them");
  if (answer === "Merge Without Them") return { leaveUncommitted: true };
  return { commit: true, message: (await ask("Commit and merge", { prompt: "The commit's message", value: sandbox.runs[0]?.label })) || undefined };
}

/** A file that the user has pointed at is applied without a question, unless it has an alert. */
async function apply(ctx: Context, sandbox: Sandbox, chosen?: string[], pointedAt = false): Promise<void> {
  const { name, project } = sandbox;
  const { revision, changes, alerts = [] } = await listWork(sandbox);
  // A rename is only whole with both of its paths.
  const paths = chosen?.concat(changes.flatMap(({ path, from }) => (from && chosen.includes(path) ? [from] : [])));
  const risks = alerts.filter((alert) => paths?.some((path) => `${path}/`.startsWith(alert.path.replace(/\/?$/, "/"))) ?? true);
  const question = `Apply ${chosen ? few(chosen, 3).join(", ") : count(changes.length, "changed file")} from ${name} to your own files?`;
  const lines = ["Nothing is staged or committed.", ...alertLines(risks)];
  if (risks.length > 0) await confirmOrReview(ctx, sandbox, question, lines, "Apply Anyway");
  else if (!pointedAt) await confirm("info", question, lines, "Apply");

  const send = ({ acceptAlerts }: Partial<MergeParams>) => perform(project, `Applying ${name}`, "changes/apply", { sandbox: sandbox.id, paths, acceptAlerts, ifRevision: revision });
  const result = await landAsking(ctx, sandbox, "Apply", send, { acceptAlerts: risks.length > 0 });
  afterLanding(ctx, sandbox, alerts, result.alerts);
  const message = result.paths.length > 0 ? `Applied ${few(result.paths, 3).join(", ")} to your files.` : "Your files have those changes already.";
  notify(ctx, "info", message, { "Show My Changes": showOwnChanges });
}

/** Every sandbox is compared with the target, which may have moved. */
function afterLanding(ctx: Context, sandbox: Sandbox, seen: readonly Alert[] = [], alerts: readonly Alert[] = []): void {
  for (const each of sandbox.project.sandboxes.values()) {
    each.refreshWork();
    ctx.events.base.fire(each);
  }
  const unseen = alerts.filter(({ path }) => !seen.some((alert) => alert.path === path));
  if (unseen.length > 0) notify(ctx, "warning", `${sandbox.name} also has ${few(unseen.map(({ path, reason }) => `${path}: ${reason}`), 5).join("; ")}.`);
}

async function update(ctx: Context, sandbox: Sandbox, params: UpdateParams = { sandbox: sandbox.id }): Promise<void> {
  const { from, conflicts, aborted } = await perform(sandbox.project, `Updating ${sandbox.name}`, "changes/update", params);
  afterLanding(ctx, sandbox);
  if (aborted) {
    notify(ctx, "info", `Aborted the ${aborted} in ${sandbox.name}.`);
    return;
  }
  if (conflicts.length === 0) {
    notify(ctx, "info", `${sandbox.name} is up to date with ${from}.`, { "Merge…": invoke("merge", sandbox) });
    return;
  }
  notify(ctx, "warning", `${sandbox.name} now has conflicts with ${from} in ${few(conflicts, 3).join(", ")}. Solve them there, then update again.`, {
    "Ask an Agent…": invoke("solveConflicts", sandbox),
    async "Open Files"() {
      for (const path of conflicts.slice(0, 10)) await vscode.commands.executeCommand("vscode.open", fileUri(sandbox, path), { preview: false });
    },
    "Open Terminal": invoke("terminal", sandbox),
  });
}
