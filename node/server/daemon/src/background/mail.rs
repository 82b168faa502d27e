//! Sends the mail requested by `qsub -m`. Each message is attempted once, and failures are only
//! logged.

use std::error::Error;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use hansa_model::policy::MailConfig;
use hansa_model::{JobId, Text};
use lettre::message::header::ContentType;
use lettre::transport::smtp::client::{Tls, TlsParameters};
use lettre::{Message, SmtpTransport, Transport};
use tokio::io::AsyncWriteExt;
use tokio::process::Command;
use tokio::sync::{Semaphore, mpsc, watch};
use tokio::task::spawn_blocking;
use tokio::time::timeout;
use url::Url;

use crate::engine::ReplicaStatus;

const MAX_QUEUED_MESSAGES: usize = 10_000;
/// How long later messages wait for the one being sent, so that delivery is usually in order.
const ORDERING_TIMEOUT: Duration = Duration::from_secs(1);
const SEND_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_CONCURRENT_SENDS: usize = 64;

type SendError = Box<dyn Error + Send + Sync>;

struct MailMessage {
    recipients: Vec<Text>,
    job: JobId,
    body: String,
}

pub(crate) struct MailQueue(mpsc::Sender<MailMessage>);

impl MailQueue {
    pub fn spawn_sender_task(status: watch::Receiver<ReplicaStatus>) -> Self {
        let (sender, mut receiver) = mpsc::channel::<MailMessage>(MAX_QUEUED_MESSAGES);
        let semaphore = Arc::new(Semaphore::new(MAX_CONCURRENT_SENDS));
        tokio::spawn(async move {
            while let Some(mail) = receiver.recv().await {
                let (policy, permit) =
                    (status.borrow().policy.clone(), semaphore.clone().acquire_owned());
                let permit = permit.await;
                let sending = tokio::spawn(async move {
                    if let Some(config) = &policy.mail {
                        send_to_all_recipients(config, &mail).await;
                    }
                    drop(permit);
                });
                // After a timeout the send continues in the background.
                let _ = timeout(ORDERING_TIMEOUT, sending).await;
            }
        });
        Self(sender)
    }

    pub fn enqueue_mail(&self, job: JobId, recipients: Vec<Text>, body: String) {
        let result = self.0.try_send(MailMessage { recipients, job, body });
        if let Err(mpsc::error::TrySendError::Full(mail)) = result {
            tracing::warn!(job = %mail.job, "the mail queue is full; dropping the message");
        }
    }
}

async fn send_to_all_recipients(config: &MailConfig, mail: &MailMessage) {
    for recipient in &mail.recipients {
        let result = timeout(SEND_TIMEOUT, send_mail(config, recipient, mail)).await;
        if let Err(error) = result.unwrap_or_else(|elapsed| Err(elapsed.into())) {
            let error = error.to_string();
            tracing::warn!(job = %mail.job, ?recipient, error, "cannot send mail");
        }
    }
}

async fn send_mail(
    config: &MailConfig,
    recipient: &str,
    mail: &MailMessage,
) -> Result<(), SendError> {
    let message = build_message(config, recipient, mail)?;
    if let Some(program) = &config.sendmail {
        run_sendmail(program, &message).await?;
    }
    if let Some(url) = &config.smtp {
        let transport = build_smtp_transport(url)?;
        spawn_blocking(move || transport.send(&message)).await??;
    }
    Ok(())
}

/// Builds the transport for `url`. With a password, `smtp://` requires STARTTLS and a verified
/// certificate: lettre would otherwise authenticate in clear text, with `?tls=opportunistic` too.
fn build_smtp_transport(url: &str) -> Result<SmtpTransport, SendError> {
    let parsed = Url::parse(url)?;
    // A `/` in a password starts the path, which lettre sends in clear text as the EHLO name.
    if parsed.path().contains('@') {
        return Err("mail.smtp: write a `/` in the password as %2F".into());
    }
    let mut builder = SmtpTransport::from_url(url)?;
    if parsed.scheme() == "smtp" && parsed.password().is_some() {
        let host = parsed.host_str().unwrap_or_default().trim_matches(['[', ']']);
        builder = builder.tls(Tls::Required(TlsParameters::new(host.into())?));
    }
    Ok(builder.build())
}

/// Pipes `message` to `program`. The process is killed if the future is cancelled.
async fn run_sendmail(program: &str, message: &Message) -> Result<(), SendError> {
    let (mut command, envelope) = (Command::new(program), message.envelope());
    command.arg("-i").args(envelope.from().into_iter().flat_map(|from| ["-f", from.as_ref()]));
    command.arg("--").args(envelope.to()).kill_on_drop(true);
    command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped());
    let mut child = command.spawn()?;
    if let Some(mut stdin) = child.stdin.take() {
        stdin.write_all(&message.formatted()).await?;
    }
    let output = child.wait_with_output().await?;
    if !output.status.success() {
        let stderr = String::from_utf8_lossy(&output.stderr);
        return Err(format!("{program} ended with {}: {}", output.status, stderr.trim()).into());
    }
    Ok(())
}

fn build_message(
    config: &MailConfig,
    recipient: &str,
    mail: &MailMessage,
) -> Result<Message, SendError> {
    let recipient: lettre::Address = if recipient.contains('@') {
        recipient.parse()?
    } else {
        format!("{recipient}@{}", config.domain).parse()?
    };
    Ok(Message::builder()
        .from(config.sender.parse()?)
        .to(recipient.into())
        .subject(format!("PBS JOB {}", mail.job))
        .header(ContentType::TEXT_PLAIN)
        .body(mail.body.clone())?)
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Write};
    use std::net::TcpListener;
    use std::thread;

    use super::*;

    fn create_mail_config(smtp: String) -> MailConfig {
        let (sender, domain) = ("hansa@example.org".into(), "example.org".into());
        MailConfig { sender, domain, sendmail: None, smtp: Some(smtp) }
    }

    fn create_mail(name: &str) -> MailMessage {
        let job = JobId {
            site: "brno".parse().unwrap(),
            number: hansa_model::JobNumber(7),
            kind: hansa_model::JobIdKind::Job,
        };
        MailMessage { recipients: Vec::new(), job, body: format!("{name}\nIt ended.") }
    }

    /// Accepts one SMTP session and returns the client's transcript. STARTTLS ends the session.
    fn receive_mail(listener: &TcpListener, ehlo_reply: &str) -> String {
        let (mut stream, _) = listener.accept().unwrap();
        let (mut transcript, mut in_data) = (String::new(), false);
        stream.write_all(b"220 ready\r\n").unwrap();
        for line in BufReader::new(stream.try_clone().unwrap()).lines().map_while(Result::ok) {
            let reply = match line.as_str() {
                "DATA" => "354 go on\r\n",
                "STARTTLS" => return transcript + "STARTTLS\n",
                text if text.starts_with("EHLO") => ehlo_reply,
                text if in_data && text != "." => "",
                _ => "250 fine\r\n",
            };
            in_data = !reply.starts_with('2');
            let _ = stream.write_all(reply.as_bytes());
            transcript += &(line + "\n");
        }
        transcript
    }

    #[tokio::test]
    async fn job_name_cannot_inject_mail_headers() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let config = create_mail_config(format!("smtp://{}", listener.local_addr().unwrap()));
        let receiver = thread::spawn(move || receive_mail(&listener, "250 fine\r\n"));
        send_mail(&config, "ann", &create_mail("job\r\nBcc: eve@example.org")).await.unwrap();
        let transcript = receiver.join().unwrap();
        assert!(
            transcript.contains("RCPT TO:<ann@example.org>") && transcript.contains("It ended.")
        );
        let (headers, _) = transcript.split_once("\n\n").unwrap();
        assert!(
            headers.contains("Subject: PBS JOB 7.brno") && !headers.contains("Bcc"),
            "{transcript}"
        );
    }

    #[tokio::test]
    async fn password_is_not_sent_without_tls() {
        let (without_tls, with_tls) = (
            "250-mock\r\n250 AUTH PLAIN LOGIN\r\n",
            "250-mock\r\n250-STARTTLS\r\n250 AUTH PLAIN LOGIN\r\n",
        );
        for query in ["", "?tls=opportunistic", "?tls=required"] {
            for ehlo_reply in [without_tls, with_tls] {
                let listener = TcpListener::bind("127.0.0.1:0").unwrap();
                let address = listener.local_addr().unwrap();
                let config = create_mail_config(format!("smtp://ann:secret@{address}{query}"));
                let receiver = thread::spawn(move || receive_mail(&listener, ehlo_reply));
                let error = send_mail(&config, "ann", &create_mail("job")).await.unwrap_err();
                let transcript = receiver.join().unwrap();
                assert!(
                    !transcript.contains("AUTH") && !transcript.contains("MAIL"),
                    "{transcript}"
                );
                assert_eq!(transcript.contains("STARTTLS"), ehlo_reply == with_tls);
                assert!(!error.to_string().contains("secret"), "{error}");
            }
        }
    }

    #[test]
    fn malformed_url_is_rejected_without_quoting_the_password() {
        for password in ["25/secret", "a/secret", "25?secret", "25#secret"] {
            let url = format!("smtp://localhost:{password}@127.0.0.1");
            let error = build_smtp_transport(&url).unwrap_err().to_string();
            assert!(!error.contains("secret"), "{error}");
        }
    }

    #[test]
    fn recipient_must_be_single_valid_address() {
        for recipient in ["ann@example.org\r\nBcc: eve@example.org", "a@b.org, c@d.org", ""] {
            assert!(
                build_message(&create_mail_config(String::new()), recipient, &create_mail("job"))
                    .is_err()
            );
        }
    }
}
