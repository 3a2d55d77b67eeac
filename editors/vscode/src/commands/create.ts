// Asks what a new sandbox should be, and makes it.
import * as vscode from "vscode";
import type { Context } from "../context";
import { ask, pick, type Choice } from "../dialogs";
import { perform } from "../perform";
import type { Project } from "../project";
import type { CreateParams, Sandbox as Info } from "../protocol";
import { projectOf } from "./target";

const checkouts: Choice<Info["checkout"]>[] = [
  { value: "worktree", label: "Worktree", icon: "git-branch", detail: "Its own branch and folder, from your last commit. You merge when ready." },
  { value: "clone", label: "Clone", icon: "repo-clone", detail: "A private copy of the repository. Its files stay inside until you merge." },
  { value: "mountless", label: "Mountless", icon: "lock", detail: "No folder of yours is attached. It starts empty, or with a repository." },
  { value: "shared", label: "Shared", icon: "folder-active", detail: "Works directly in this folder, so its edits are yours at once. The least isolated." },
];

const backends: Record<string, string> = {
  native: "Linux namespaces, with this machine's tools. Starts at once.",
  docker: "A container from an image. Needs Docker or Podman.",
  microvm: "A small virtual machine with a kernel of its own. Needs QEMU.",
  sbx: "A virtual machine of Docker Sandboxes. Needs its sbx command.",
};

export function registerCreate(ctx: Context): void {
  ctx.command("create", async (target) => {
    const project = await projectOf(ctx, target);
    const params = await askForSandbox(project);
    await perform(project, `Creating ${params.name}`, "sandbox/create", params);
    await vscode.commands.executeCommand("berth.sandboxes.focus");
  });
}

export async function askForSandbox(project: Project): Promise<CreateParams & { name: string }> {
  const { settings } = await project.request("config/show", {});
  const configured = (key: string) => settings.findLast((setting) => setting.key === key)?.value;
  const offered = checkouts.filter(({ value }) => project.capabilities.checkouts.includes(value));
  const checkout = await pick("New sandbox: where should its code live?", defaultFirst(offered, configured("checkout")));
  const repos = checkout === "mountless" && !configured("repos") ? await askForRepositories(project) : undefined;
  const isolations = project.capabilities.backends.map((name) => ({ value: name, label: name, detail: backends[name] }));
  const backend = isolations.length > 1 ? await pick("New sandbox: what should isolate it?", defaultFirst(isolations, configured("backend"))) : undefined;
  return { checkout, repos, backend, name: await askForName(project, "New sandbox: its name") };
}

function defaultFirst<T>(choices: Choice<T>[], value: unknown): Choice<T>[] {
  const chosen = choices.filter((choice) => choice.value === value).map((choice) => ({ ...choice, description: "default" }));
  return [...chosen, ...choices.filter((choice) => choice.value !== value)];
}

async function askForRepositories(project: Project): Promise<string[]> {
  const title = "New sandbox: what should it start with?";
  const start = await pick<"project" | "url" | "empty">(title, [
    { value: "project", label: "A copy of this project", icon: "repo", detail: "Its commits are copied in, and the work can be merged back." },
    { value: "url", label: "Another repository…", icon: "globe", detail: "A public URL, cloned from inside." },
    { value: "empty", label: "Nothing", icon: "circle-large-outline", detail: "An empty workspace." },
  ]);
  if (start === "url") return [await ask(title, { prompt: "The repository's URL", check: (url) => (url ? undefined : "Enter a URL.") })];
  return start === "project" ? [project.root] : [];
}

export function askForName(project: Project, title: string): Promise<string> {
  let number = 1;
  while (project.named(`task-${number}`)) number++;
  return ask(title, {
    prompt: "A short name, such as fix-login",
    value: `task-${number}`,
    check(name) {
      if (project.named(name)) return "A sandbox has that name already.";
      return /^[a-z\d][\w.-]{0,62}$/i.test(name) ? undefined : "Use up to 63 letters, digits, - _ and ., beginning with a letter or a digit.";
    },
  });
}
