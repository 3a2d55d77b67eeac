// Start, stop, recreate, remove and restore.
import type { Context } from "../context";
import { confirm, notify, pick } from "../dialogs";
import { ensureRunning, perform } from "../perform";
import { isActive, type Project } from "../project";
import type { Sandbox } from "../sandbox";
import { closeTabs } from "../tabs";
import { askForName } from "./create";
import { projectOf, refusal, sandboxOf } from "./target";

export function registerLifecycle(ctx: Context): void {
  ctx.command("start", async (target) => ensureRunning(await sandboxOf(ctx, target, "start", (sandbox) => !sandbox.running)));
  ctx.command("stop", async (target) => {
    const sandbox = await sandboxOf(ctx, target, "stop", ({ running }) => running);
    await confirmIfAtWork(sandbox, "Stop");
    await perform(sandbox.project, `Stopping ${sandbox.name}`, "sandbox/stop", { sandbox: sandbox.id });
  });
  ctx.command("recreate", async (target) => recreate(await sandboxOf(ctx, target, "recreate")));
  ctx.command("remove", async (target) => remove(ctx, await sandboxOf(ctx, target, "remove")));
  ctx.command("restore", async (target) => {
    const project = await projectOf(ctx, target);
    const { sandboxes } = await project.request("sandbox/list", { removed: true });
    if (sandboxes.length === 0) throw refusal("There is no removed sandbox to restore");
    const choices = sandboxes.reverse().map((info) => {
      return { value: info, label: info.name, description: info.branch, detail: info.removedAt && `Removed ${new Date(info.removedAt).toLocaleString()}` };
    });
    await restore(project, await pick("Which sandbox do you want to restore?", choices));
  });
}

async function confirmIfAtWork(sandbox: Sandbox, verb: string): Promise<void> {
  const run = sandbox.runs.find(isActive);
  if (run) await confirm("warning", `${verb} ${sandbox.name} while ${run.agent} is at work?`, ["That cancels the agent. Its files and commits stay."], verb);
}

async function recreate({ project, id, name }: Sandbox): Promise<void> {
  const { lost = [], changed = [] } = await perform(project, `Looking at ${name}`, "sandbox/recreate", { sandbox: id, dryRun: true });
  const lines = [
    "It is rebuilt from your present config. Its workspace, home, /tmp and logins stay.",
    ...(changed.length > 0 ? ["", "Changed:", ...changed] : []),
    ...(lost.length > 0 ? ["", "Lost:", ...lost] : []),
  ];
  await confirm("warning", `Recreate ${name}?`, lines, "Recreate");
  await perform(project, `Recreating ${name}`, "sandbox/recreate", { sandbox: id });
  project.refresh();
}

/** It does not ask first, since it can be undone. */
async function remove(ctx: Context, sandbox: Sandbox): Promise<void> {
  const { project, name } = sandbox;
  await confirmIfAtWork(sandbox, "Remove");
  const result = await perform(project, `Removing ${name}`, "sandbox/remove", { sandbox: sandbox.id });
  await closeTabs(sandbox);
  const facts = [
    `Removed ${name}.`,
    result.keptBranch && `Its commits stay on the branch ${result.keptBranch}.`,
    result.lacks?.length && `Set aside with it: ${result.lacks.join("; ")}.`,
  ];
  notify(ctx, result.lacks?.length ? "warning" : "info", facts.filter(Boolean).join(" "), { Undo: !result.purged && (() => restore(project, sandbox)) });
}

async function restore(project: Project, removed: { id: string; name: string }): Promise<Sandbox> {
  const name = project.named(removed.name) ? await askForName(project, `The name ${removed.name} is taken. Restore it as`) : undefined;
  const { id } = await perform(project, `Restoring ${removed.name}`, "sandbox/restore", { sandbox: removed.id, name });
  return project.sandbox(id);
}
