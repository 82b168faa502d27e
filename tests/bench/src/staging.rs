//! Compares staging with a plain TCP copy. Both copy one file to another over loopback.

use std::fs::{self, File};
use std::io::{self, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::path::Path;
use std::thread;
use std::time::Duration;

use anyhow::{Result, anyhow};
use hansa_staging::{Destination, ReceiveOptions};

use crate::BenchArgs;
use crate::completion_pipe::CompletionPipe;
use crate::report::{ResultTable, format_quantity};
use crate::schedulers::{DemoGrid, SchedulerInstance};
use crate::shell::{ShellEnvironment, capture_stdout};
use crate::timing::{measure_duration, measure_median};

const RUN_COUNT: u32 = 3;

pub fn compare_copy_methods(options: &BenchArgs) -> Result<()> {
    let dir = options.create_state_directory()?;
    let (source, destination) = (dir.path().join("source"), dir.path().join("copy"));
    write_random_file(&source, options.stage_mib)?;
    let grid = DemoGrid::start_grid(
        ShellEnvironment::new(dir.path()),
        options,
        "--sites 2 --no-shared-files --bare",
    )?;
    let completion_pipe = CompletionPipe::create_fifo(dir.path().join("marks"))?;

    let copies: [(_, &dyn Fn() -> Result<Duration>); 4] = [
        ("plain TCP copy", &|| measure_plain_copy(&source, &destination, false)),
        ("plain TCP copy, then a sync", &|| measure_plain_copy(&source, &destination, true)),
        ("staging's protocol alone, over TCP", &|| measure_staging_library(&source, &destination)),
        ("stage-in at another site, from qsub to the script", &|| {
            measure_stage_in(&grid, &source, &completion_pipe)
        }),
    ];
    let (mut table, mut baseline_speed) =
        (ResultTable::new("one large file", ["speed", "of the first"]), None);
    for (title, copy) in copies {
        let elapsed = measure_median(RUN_COUNT, Duration::MAX, || {
            copy().inspect(|_| _ = fs::remove_file(&destination))
        })?;
        let speed = options.stage_mib as f64 / elapsed.as_secs_f64();
        table.add_cell(title, format_quantity(speed, " MiB/s"));
        table.add_cell(title, format_quantity(speed / *baseline_speed.get_or_insert(speed), "x"));
    }
    Ok(())
}

fn write_random_file(path: &Path, size_mib: u64) -> io::Result<()> {
    let (mut file, mut block) = (File::create(path)?, vec![0; 1 << 20]);
    fastrand::fill(&mut block);
    for _ in 0..size_mib {
        file.write_all(&block)?;
    }
    file.sync_all()
}

fn measure_tcp_transfer(
    send: impl FnOnce(TcpStream) -> Result<()> + Send,
    receive: impl FnOnce(TcpStream) -> Result<()>,
) -> Result<Duration> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let client_socket = TcpStream::connect(listener.local_addr()?)?;
    let (server_socket, _) = listener.accept()?;
    client_socket.set_nodelay(true)?;
    measure_duration(|| {
        thread::scope(|scope| {
            let sender = scope.spawn(|| send(client_socket));
            receive(server_socket).and(sender.join().map_err(|_| anyhow!("the sender panicked"))?)
        })
    })
}

/// Measures a copy with 256 KiB reads and writes, which is faster than `nc`.
fn measure_plain_copy(source: &Path, destination: &Path, should_sync: bool) -> Result<Duration> {
    fn copy_stream(source: &mut dyn io::Read, destination: &mut dyn Write) -> Result<()> {
        io::copy(&mut io::BufReader::with_capacity(256 << 10, source), destination)?;
        Ok(())
    }
    measure_tcp_transfer(
        |mut socket| copy_stream(&mut File::open(source)?, &mut socket),
        |mut socket| {
            let mut file = File::create(destination)?;
            copy_stream(&mut socket, &mut file)?;
            Ok(if should_sync { file.sync_all() } else { Ok(()) }?)
        },
    )
}

fn measure_staging_library(source: &Path, destination: &Path) -> Result<Duration> {
    let receive_options = ReceiveOptions {
        destinations: vec![Destination::from_path(destination)],
        ..ReceiveOptions::default()
    };
    measure_tcp_transfer(
        |socket| {
            Ok(hansa_staging::send_files(socket, &[Some(source.to_owned().into())], |_| {})
                .map(drop)?)
        },
        |socket| {
            let error_message = hansa_staging::receive_files(socket, &receive_options, |_| {})?
                .format_error_summary();
            error_message.map_or(Ok(()), |error_message| Err(anyhow!(error_message)))
        },
    )
}

fn measure_stage_in(
    grid: &DemoGrid,
    source: &Path,
    completion_pipe: &CompletionPipe,
) -> Result<Duration> {
    let shell = grid.get_shell();
    capture_stdout(&mut shell.parse_command_line("hansa node drain --reason staging site1-n1")?)?;
    let mut submit_command = shell.parse_command_line(grid.get_command_set().submit)?;
    submit_command.args([
        "-W",
        "sandbox=PRIVATE",
        "-W",
        &format!("stagein=copy@localhost:{}", source.display()),
    ]);
    submit_command.arg(shell.write_script(
        "job.sh",
        &format!("{}\ntest -s copy", completion_pipe.build_notify_script()),
    )?);
    let mut id = String::new();
    let elapsed = measure_duration(|| {
        id = capture_stdout(&mut submit_command)?;
        completion_pipe.wait_for_notifications(1)
    })?;
    capture_stdout(&mut shell.parse_command_line(&format!("hansa wait {id}"))?)?;
    Ok(elapsed)
}
