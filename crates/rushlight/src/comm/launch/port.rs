//! The exchange through a port that rank 0 opens, and closes once every rank has been answered.
//!
//! A rank sends a greeting of fixed size: [`MAGIC`], the job's token padded with zeros, and its
//! rank and the size as little-endian `u32`s. The answer is [`ACCEPTED`] and the message, or [`REFUSED`].

use std::io::{self, Read, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};

use super::rendezvous::Rendezvous;
use super::socket::{Waiting, is_transient};
use crate::sync::lock;

/// It ends with the protocol's version.
const MAGIC: &[u8; 8] = b"RUSHLT\0\x01";
const TOKEN_BYTES: usize = 256;
const GREETING_BYTES: usize = MAGIC.len() + TOKEN_BYTES + 8;
const ACCEPTED: u8 = b'Y';
const REFUSED: u8 = b'N';
/// Beyond this many callers that have not finished their greeting, the oldest is dropped.
const MOST_CALLERS: usize = 256;

pub(super) fn share(
    rendezvous: &Rendezvous,

    message: &mut [u8],
    waiting: &Waiting,
) -> io::Result<()> {
    if rendezvous.token.len() > TOKEN_BYTES {
        return Err(io::Error::other(format!("the job's token has over {TOKEN_BYTES} bytes")));
    }
    if rendezvous.rank == 0 {
        return serve(rendezvous, message, waiting);
    }
    *lock(&waiting.awaited) = vec![0];
    loop {
        let (mut stream, mut verdict) = (waiting.connect(rendezvous)?, [0]);
        let greeted = stream.write_all(&greeting(rendezvous, rendezvous.rank));
        // A crowded rank 0 may have dropped the connection.
        if greeted.and_then(|()| waiting.read(&stream, &mut verdict)).is_err() {
            waiting.pause()?;
        } else if verdict == [ACCEPTED] {
            return waiting.read(&stream, message);
        } else {
            return Err(io::Error::other(
                "it refused this rank: another job has the port, or the ranks differ in their \
                 number or in RUSHLIGHT_JOB_TOKEN, or two have one rank",
            ));
        }
    }
}

fn greeting(rendezvous: &Rendezvous, rank: usize) -> Vec<u8> {
    let mut greeting = [MAGIC, rendezvous.token.as_bytes()].concat();
    greeting.resize(MAGIC.len() + TOKEN_BYTES, 0);
    greeting.extend(
        [rank, rendezvous.size].into_iter().flat_map(|number| (number as u32).to_le_bytes()),
    );
    greeting
}

fn serve(rendezvous: &Rendezvous, message: &[u8], waiting: &Waiting) -> io::Result<()> {
    let listener = TcpListener::bind(&own_addresses(rendezvous)?[..]).map_err(|error| {
        io::Error::other(format!(
            "rank 0 cannot listen there ({error}); check MASTER_ADDR and MASTER_PORT"
        ))
    })?;
    listener.set_nonblocking(true)?;
    let mut missing: Vec<usize> = (1..rendezvous.size).collect();
    let mut callers: Vec<(TcpStream, Vec<u8>)> = Vec::new();
    while !missing.is_empty() {
        lock(&waiting.awaited).clone_from(&missing);
        waiting.pause()?;
        for stream in listener.incoming().map_while(Result::ok).take(MOST_CALLERS) {
            if stream.set_nonblocking(true).is_ok() {
                callers.push((stream, Vec::new()));
            }
        }
        callers.retain_mut(|(stream, heard)| {
            let wanted = (GREETING_BYTES - heard.len()) as u64;
            let read = Read::take(&*stream, wanted).read_to_end(heard);
            if heard.len() < GREETING_BYTES {
                return read.is_err_and(|error| is_transient(&error));
            }
            let rank = u32::from_le_bytes(heard[GREETING_BYTES - 8..].as_chunks().0[0]) as usize;
            // Every byte is compared, so that the time tells nothing about the token.
            let expected = greeting(rendezvous, rank);
            let difference = heard.iter().zip(expected).fold(0, |all, (a, b)| all | (a ^ b));
            if difference != 0 || !missing.contains(&rank) {
                drop(stream.write_all(&[REFUSED]));
            } else if stream.write_all(&[&[ACCEPTED], message].concat()).is_ok() {
                missing.retain(|&other| other != rank);
            }
            false
        });
        callers.drain(..callers.len().saturating_sub(MOST_CALLERS));
    }
    Ok(())
}

/// Only the address that the others were told. Debian maps a machine's own name to 127.0.1.1, which
/// says nothing of where they will call, so that one stands for all of the machine's addresses.
fn own_addresses(rendezvous: &Rendezvous) -> io::Result<Vec<SocketAddr>> {
    let is_name = rendezvous.host.parse::<IpAddr>().is_err();
    let widen = |address: SocketAddr| {
        if is_name && address.ip() == Ipv4Addr::new(127, 0, 1, 1) {
            SocketAddr::from((Ipv4Addr::UNSPECIFIED, address.port()))
        } else {
            address
        }
    };
    Ok((&*rendezvous.host, rendezvous.port).to_socket_addrs()?.map(widen).collect())
}
