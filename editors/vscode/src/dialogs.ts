// Every notification, dialog and picker. The editor renders links and icons in their text, so all of it is made inert here.
import * as vscode from "vscode";
import { inert } from "./text";

/** Buttons, by their titles. One that is false or undefined is left out. */
export type Actions = Record<string, (() => unknown) | false | undefined>;
export type Level = "info" | "warning" | "error";

export interface Runner {
  attempt(action: () => unknown): Promise<void>;
}

function show(level: Level, message: string, options: vscode.MessageOptions, titles: readonly string[]): Thenable<string | undefined> {
  const { window } = vscode;
  const open = { info: window.showInformationMessage, warning: window.showWarningMessage, error: window.showErrorMessage }[level];
  const items = titles.map((key) => ({ key, title: inert(key, 60) }));
  return open(inert(message), options, ...items).then((item) => item?.key);
}

/** Returns at once, since a notification may never be answered. */
export function notify(runner: Runner, level: Level, message: string, actions: Actions = {}): void {
  const titles = Object.keys(actions).filter((title) => actions[title]);
  void show(level, message, {}, titles).then(async (title) => {
    const action = title && actions[title];
    if (action) await runner.attempt(action);
  });
}

/** Asks in a modal dialog. Dismissing it cancels the command. */
export async function confirm<const T extends string>(level: Level, question: string, lines: readonly string[], ...answers: T[]): Promise<T> {
  const detail = lines.map((line) => inert(line)).join("\n");
  return answered((await show(level, question, { modal: true, detail }, answers)) as T | undefined);
}

export interface Choice<T> {
  value: T;
  label: string;
  /** The name of a codicon. */
  icon?: string;
  description?: string;
  detail?: string;
}

/** Dismissing it cancels the command. */
export async function pick<T>(title: string, choices: readonly Choice<T>[]): Promise<T> {
  const items = choices.map(({ value, label, icon, description, detail }) => ({
    value,
    label: (icon ? `$(${icon}) ` : "") + inert(label),
    description: description && inert(description),
    detail: detail && inert(detail),
  }));
  return answered(await vscode.window.showQuickPick(items, { title: inert(title), matchOnDescription: true, ignoreFocusOut: true })).value;
}

export interface Question {
  prompt: string;
  value?: string;
  placeHolder?: string;
  /** Says what is wrong with an answer, if anything. */
  check?: (answer: string) => string | undefined;
}

/** Dismissing it cancels the command. */
export async function ask(title: string, { prompt, value, placeHolder, check }: Question): Promise<string> {
  const validateInput = (answer: string) => inert(check?.(answer.trim()) ?? "");
  return answered(await vscode.window.showInputBox({ title: inert(title), prompt: inert(prompt), value, placeHolder, validateInput, ignoreFocusOut: true })).trim();
}

/** The editor keeps a progress notification up for a while, which would bury the outcome of quick work. */
const progressDelayMs = 400;

export async function showProgress<T>(title: string, work: (report: (message: string) => void, token: vscode.CancellationToken) => Promise<T>): Promise<T> {
  const source = new vscode.CancellationTokenSource();
  let shown: vscode.Progress<{ message?: string }> | undefined;
  let message: string | undefined;
  const result = work((text) => {
    message = inert(text, 200);
    shown?.report({ message });
  }, source.token);
  const timer = setTimeout(() => {
    void vscode.window.withProgress({ location: vscode.ProgressLocation.Notification, title: inert(title), cancellable: true }, (progress, token) => {
      token.onCancellationRequested(() => source.cancel());
      shown = progress;
      progress.report({ message });
      return Promise.allSettled([result]);
    });
  }, progressDelayMs);
  try {
    return await result;
  } finally {
    clearTimeout(timer);
    source.dispose();
  }
}

function answered<T>(answer: T | undefined): T {
  if (answer === undefined) throw new vscode.CancellationError();
  return answer;
}
