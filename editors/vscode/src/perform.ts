// A request that the user is waiting for: it shows progress, can be cancelled, and asks for trust where that is missing.
import { isKind, type Method, type Params, type Result } from "./connection";
import { showProgress } from "./dialogs";
import type { Project } from "./project";
import type { Sandbox } from "./sandbox";
import { printable } from "./text";
import { askForTrust } from "./trust";

export async function perform<M extends Method>(project: Project, title: string, method: M, params: Params<M>): Promise<Result<M>> {
  const send = () =>
    showProgress(title, (report, token) =>
      project.request(method, params, {
        token,
        onProgress({ message, percentage }) {
          if (message) report(printable(message) + (percentage && percentage > 0 ? ` (${percentage}%)` : ""));
        },
      }),
    );
  try {
    return await send();
  } catch (error) {
    if (!isKind(error, "untrusted")) throw error;
    await askForTrust(project, error.data.paths?.[0]);
    return send();
  }
}

/** Files are served only while a sandbox runs, so a command that opens them does this first. */
export async function ensureRunning(sandbox: Sandbox): Promise<void> {
  if (sandbox.running) return;
  await perform(sandbox.project, `Starting ${sandbox.name}`, "sandbox/start", { sandbox: sandbox.id });
  await sandbox.project.sandbox(sandbox.id);
}
