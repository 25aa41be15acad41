import subprocess


def create_self_signed_certificate(directory, name, address):
    key, certificate = directory / f"{name}.key", directory / f"{name}.pem"
    request = f"req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name}"
    command = ["openssl", *request.split(), "-addext", f"subjectAltName={address}", "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)
    return certificate, key
