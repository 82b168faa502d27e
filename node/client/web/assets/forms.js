// Dialogs and toasts for user and operator actions.

import { getJobPath, sendRequest } from "./api.js";
import { h } from "./dom.js";
import { getJobUrl } from "./parts.js";

let toastTimer;

export function showToast(text) {
  const element = document.getElementById("toast");
  element.textContent = text;
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => (element.textContent = ""), 8000);
}

/** Sends a request without confirmation, shows `successMessage` or the error, and refreshes the page. */
export async function performAction(method, path, successMessage) {
  await sendRequest(method, path).then(() => showToast(successMessage), (error) => showToast(error.message));
  dispatchEvent(new Event("stale"));
}

/** If `submitForm` throws, the dialog shows the error and stays open with its input. */
function openDialog(title, fields, submitLabel, submitForm) {
  const [dialog, errorElement] = [document.getElementById("dialog"), h("p.error-message", { role: "alert" })];
  const submitButton = h("button.primary", { type: "submit" }, submitLabel);
  const onsubmit = async (event) => {
    event.preventDefault();
    submitButton.disabled = true;
    try {
      showToast(await submitForm(Object.fromEntries(new FormData(event.target))));
      dialog.close();
      dispatchEvent(new Event("stale"));
    } catch (error) {
      errorElement.textContent = error.message;
    }
    submitButton.disabled = false;
  };
  const cancelButton = h("button", { type: "button", onclick: () => dialog.close() }, "Cancel");
  dialog.replaceChildren(h("form", { onsubmit }, h("h2", { id: "dialog-title" }, title), fields, errorElement, h("div.actions", cancelButton, submitButton)));
  dialog.showModal();
}

const renderField = (label, name, attributes = {}) => h("label", label, h("input", { name, ...attributes }));

export function openSubmitDialog(status) {
  const fields = [
    h("label", "Script", h("textarea", { name: "script", rows: 9, required: true, spellcheck: "false" }, "#!/bin/sh\n#PBS -l walltime=0:10:00\n\nhostname\n")),
    h("div.pair", renderField("Name", "N"), renderField("Queue", "q", { placeholder: status.default_queue })),
    renderField("Resources", "l", { placeholder: "select=1:ncpus=4:mem=8gb" }),
    renderField("Directory for its output", "directory", { placeholder: "your home" }),
  ];
  openDialog("Submit a job", fields, "Submit", async ({ script, directory, ...flags }) => {
    const options = Object.entries(flags).filter(([, value]) => value).flatMap(([flag, value]) => [`-${flag}`, value]);
    const { id, notes } = await sendRequest("POST", "/jobs", { script, options, directory: directory || undefined });
    location.hash = getJobUrl(id);
    return [`Submitted ${id}`, ...notes].join(". ");
  });
}

export const openDeleteDialog = (job) =>
  openDialog(`Delete ${job.id}?`, h("p", "If it runs, it gets TERM and then KILL. This cannot be undone."), "Delete", async () => {
    await sendRequest("DELETE", getJobPath(job.id));
    return `Deleted ${job.id}`;
  });

export const openSignalDialog = (job) =>
  openDialog(`Signal ${job.id}`, renderField("Signal", "signal", { value: "USR1", required: true }), "Send", async (signal) => {
    await sendRequest("POST", `${getJobPath(job.id)}/signal`, signal);
    return `Sent ${signal.signal} to ${job.id}`;
  });

export const openDrainDialog = (node) =>
  openDialog(`Drain ${node.name}`, [h("p", "Its jobs go on, and it gets no new ones."), renderField("Reason", "reason", { required: true })], "Drain", async (reason) => {
    await sendRequest("PUT", `/nodes/${node.name}/drain`, reason);
    return `${node.name} takes no new jobs`;
  });

export function openMaintenanceDialog(node) {
  const timeFields = [renderField("From", "from", { type: "datetime-local", required: true }), renderField("Until, if known", "until", { type: "datetime-local" })];
  const fields = [h("p", "No job starts that could still be there by then."), h("div.pair", timeFields)];
  openDialog(`Maintenance of ${node.name}`, fields, "Plan", async ({ from, until }) => {
    const maintenanceWindow = { from: new Date(from), until: until ? new Date(until) : null };
    const { affected } = await sendRequest("PUT", `/nodes/${node.name}/maintenance`, maintenanceWindow);
    return affected.length ? `Planned. These running jobs overlap it: ${affected.join(", ")}` : "Planned. No running job overlaps it.";
  });
}
