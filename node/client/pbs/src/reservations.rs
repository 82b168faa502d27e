//! `pbs_rsub`, `pbs_rstat` and `pbs_rdel`: advance reservations.

use hansa_api::{ReservationRequest, ReservationView};
use hansa_client::{ProcessContext, generate_idempotency_key};
use hansa_directives::{QsubOptions, getopt, parse_start_time};
use hansa_model::{DurationMs, JobSpec, QueueName, RequestError, ReservationNumber};

use crate::attribute_writer::{AttributeWriter, ObjectKind, OutputFormat};
use crate::attributes::{AttributeValue, Attributes};
use crate::clock::{format_local_time, get_current_time};
use crate::error::OtherSiteError;
use crate::qstat::{build_resource_list, format_exec_vnode};
use crate::table::TableColumn::{Left, Unbounded};
use crate::{CommandError, CommandSession, operands, table};

pub const SUBMIT_USAGE: &str = "\
[-R start] [-D duration] [-E end] [-l resource_list] [-N name] [-U user_list]
\t[-I seconds]";

const RESERVATION_KIND: ObjectKind =
    ObjectKind { label: "Resv ID: ", key: "Reservations", indent: "" };

pub fn run_pbs_rsub(session: &mut CommandSession, args: &[String]) -> Result<(), CommandError> {
    // `-I`, the time to wait for confirmation, is accepted and ignored because the response is
    // immediate.
    let arguments = getopt::parse_arguments(args, "D:E:I:l:N:R:U:")?;
    if let Some(argument) = arguments.operands.first() {
        return Err(CommandError::from_usage_message(format!("{argument:?} is not an option")));
    }
    let process = ProcessContext::new()?;
    let mut default_spec = JobSpec::default();
    default_spec.files.submit_dir = "/".into();
    let flags = arguments.flags.iter().filter(|(letter, _)| "lN".contains(*letter)).cloned();
    let (JobSpec { name, mut request, .. }, _) =
        QsubOptions::from_flags(flags)?.alter_spec(&default_spec, &process)?;

    let parse_date = |letter| {
        arguments
            .get_value(letter)
            .map(|text| parse_start_time(text, &jiff::ZonedDateTime::now()))
            .transpose()
    };
    let duration = arguments.get_value('D').map(str::parse::<DurationMs>).transpose()?;
    let duration =
        duration.or(Some(request.walltime).filter(|walltime| *walltime != DurationMs::ZERO));
    let (start, end) = match (parse_date('R')?, duration, parse_date('E')?) {
        (Some(start), Some(walltime), Some(end)) if start + walltime != end => {
            return Err(CommandError::from_usage_message(
                "the start time (-R) plus the duration (-D) does not equal the end time (-E)",
            ));
        }
        (Some(start), _, Some(end)) => (start, end),
        (None, Some(walltime), Some(end)) => (end - walltime, end),
        (None, None, Some(end)) => (get_current_time(), end),
        (start, Some(walltime), None) => {
            let start = start.unwrap_or_else(get_current_time);
            (start, start + walltime)
        }
        (_, None, None) => {
            return Err(CommandError::from_usage_message(
                "specify a duration with -D or an end time with -E",
            ));
        }
    };
    if end <= start {
        return Err(CommandError::from_usage_message(
            "the end time must be later than the start time",
        ));
    }
    request.walltime = end.duration_since(start);
    let users =
        arguments.get_value('U').map(operands::parse_user_list).transpose()?.unwrap_or_default();
    let name = arguments.has_flag('N').then_some(name);
    let reservation = session.client.create_reservation(ReservationRequest {
        idempotency_key: generate_idempotency_key()?,
        name,
        start,
        request,
        users,
    })?;
    session.print_line(format_args!("{} CONFIRMED", format_reservation_id(&reservation)))
}

pub fn run_pbs_rstat(session: &mut CommandSession, args: &[String]) -> Result<(), CommandError> {
    let arguments = getopt::parse_arguments(args, "BfFS")?;
    let reservations = session.client.list_reservations()?;
    let mut selected: Vec<_> =
        reservations.iter().filter(|_| arguments.operands.is_empty()).collect();
    for operand in &arguments.operands {
        let found = parse_reservation_number(session, operand).and_then(|number| {
            Ok(reservations
                .iter()
                .find(|reservation| reservation.number == number)
                .ok_or(RequestError::UnknownReservation(number))?)
        });
        match found {
            Ok(reservation) => selected.push(reservation),
            Err(error) => session.report_error(error),
        }
    }
    let writer = &mut session.writer;
    if arguments.has_flag('f') || arguments.has_flag('F') {
        let mut attribute_writer = AttributeWriter::begin_output(
            RESERVATION_KIND,
            OutputFormat::Text { wrap: false },
            &mut session.client,
            writer,
        )?;
        for reservation in &selected {
            attribute_writer.write_object(
                writer,
                &format_reservation_id(reservation),
                &build_reservation_attributes(reservation),
            )?;
        }
        return Ok(());
    }
    if arguments.has_flag('B') {
        for reservation in &selected {
            session.print_line(format_args!("Name: {}", format_reservation_id(reservation)))?;
        }
        return Ok(());
    }
    let columns = [Left(15), Left(13), Left(8), Left(5), Unbounded(35)];
    if !selected.is_empty() {
        table::write_header(
            writer,
            &columns,
            &["Resv ID", "Queue", "User", "State", "Start / Duration / End"],
        )?;
    }
    for reservation in selected {
        let [start, end] = [reservation.start, reservation.start + reservation.request.walltime]
            .map(|time| format_local_time(time, "%a %b %d %H:%M"));
        let schedule = format!("{start} / {} / {end}", reservation.request.walltime.as_secs());
        let (queue, state) = (
            QueueName::from_reservation_number(reservation.number),
            get_state_names(reservation).0,
        );
        table::write_row(
            writer,
            &columns,
            &[
                &format_reservation_id(reservation),
                queue.as_str(),
                reservation.owner.as_str(),
                state,
                &schedule,
            ],
        )?;
    }
    Ok(())
}

pub fn run_pbs_rdel(session: &mut CommandSession, args: &[String]) -> Result<(), CommandError> {
    let operands = getopt::parse_arguments(args, "")?.operands;
    if operands.is_empty() {
        return Err(CommandError::from_usage_message("missing reservation_id operand"));
    }
    for operand in operands {
        if let Err(error) =
            parse_reservation_number(session, &operand).and_then(|reservation_number| {
                Ok(session.client.delete_reservation(reservation_number)?)
            })
        {
            session.report_error(error);
        }
    }
    Ok(())
}

fn format_reservation_id(reservation: &ReservationView) -> String {
    format!("R{}.{}", reservation.number, reservation.site)
}

/// Returns the short and long PBS state names.
fn get_state_names(reservation: &ReservationView) -> (&'static str, &'static str) {
    match (reservation.unavailable_nodes.is_empty(), reservation.is_active) {
        (false, _) => ("DG", "RESV_DEGRADED"),
        (true, true) => ("RN", "RESV_RUNNING"),
        (true, false) => ("CO", "RESV_CONFIRMED"),
    }
}

/// Parses the number in `R31` or `R31.site`. Fails if `site` is not the local site.
fn parse_reservation_number(
    session: &mut CommandSession,
    operand: &str,
) -> Result<ReservationNumber, CommandError> {
    let (head, site) = operand.split_once(['.', '@']).unwrap_or((operand, ""));
    let number = head.strip_prefix('R').unwrap_or(head).parse();
    let number = number.map_err(|_| {
        CommandError::from_message(format!("illegally formed reservation identifier: {operand}"))
    })?;
    let local_site = session.client.get_server_info()?.site;
    if !format!("{local_site}.").starts_with(&format!("{site}.")) && !site.is_empty() {
        let (operand, site) = (operand.into(), site.into());
        return Err(OtherSiteError::Reservation { operand, local_site, site }.into());
    }
    Ok(number)
}

fn build_reservation_attributes(reservation: &ReservationView) -> Attributes {
    let ReservationView { start, request, .. } = reservation;
    let mut attributes = Attributes::default();
    attributes.add_text("Reserve_Name", reservation.name.as_deref().unwrap_or("NULL"));
    attributes
        .add_text("Reserve_Owner", format_args!("{}@{}", reservation.owner, reservation.site));
    attributes.add_text("reserve_state", get_state_names(reservation).1);
    attributes.add_date("reserve_start", *start);
    attributes.add_date("reserve_end", *start + request.walltime);
    attributes.add_number("reserve_duration", request.walltime.as_secs());
    attributes.add_text("queue", QueueName::from_reservation_number(reservation.number));
    attributes.push(
        "Resource_List",
        AttributeValue::Group(build_resource_list(request, request.walltime)),
    );
    attributes.add_text("resv_nodes", format_exec_vnode(request, &reservation.placement));
    attributes.add_joined("unavailable_nodes", &reservation.unavailable_nodes);
    attributes
        .add_joined("Authorized_Users", [&reservation.owner].into_iter().chain(&reservation.users));
    attributes.add_text("server", &reservation.site);
    attributes
}
